# Both hooks use the gradspec of the active environment, since they need the project's own torch and dependencies.
- id: gradspec-against
  name: gradspec (compare with HEAD)
  description: Fails if a commit changes what a module computes. Name the package in `args`.
  entry: gradspec check --against HEAD --check snapshot --device cpu
  language: system
  types: [python]
  pass_filenames: false
- id: gradspec
  name: gradspec (changed cases)
  description: Runs the eager checks on the entries that the edits can affect. Name the entries file in `args`.
  entry: gradspec run --changed --check values,gradients,contract,kernels,laws --device cpu
  language: system
  types: [python]
  pass_filenames: false

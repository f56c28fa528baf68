"""`gradspec repro`: a short script that shows a case's fault, if possible without gradspec."""

"""The site: sphinx-build -W docs site"""

import gradspec

project = "gradspec"
release = gradspec.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = f"gradspec {release}"
html_show_copyright = False
myst_heading_anchors = 3
default_role = "code"  # Docstrings write `code` as Markdown does.
add_module_names = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True
html_static_path = ["static"]
html_css_files = ["messages.css"]

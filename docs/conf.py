"""Sphinx settings. The build needs no network and runs no notebook."""

from sphinx.ext.napoleon import NumpyDocstring

import mufacet

project = "mufacet"
author = "the mufacet developers"
copyright = author
release = mufacet.__version__

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
templates_path = ["_templates"]
exclude_patterns = ["_build", "_templates", "**/.ipynb_checkpoints", "tutorials/README.md"]
html_theme = "furo"

myst_enable_extensions = ["amsmath", "colon_fence", "deflist", "dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"

autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
napoleon_google_docstring = False
napoleon_use_rtype = False


def _returns_as_prose(docstring, section):
    """Render a Returns section as written: it lists the fields that are set, where napoleon expects a type."""
    return docstring._parse_generic_section(section, use_admonition=False)


NumpyDocstring._parse_returns_section = _returns_as_prose

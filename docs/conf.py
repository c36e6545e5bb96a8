"""Sphinx's settings for the site."""

project = html_title = "probjax_ais"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_show_copyright = "furo", False
default_role = "code"
myst_heading_anchors = 3
add_module_names = False
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_typehints, autodoc_preserve_defaults = "none", True
napoleon_use_ivar = True


def skip_fields(app, what, name, value, skip, options):
    """Each class's docstring describes its fields."""
    return skip or str(value.__doc__).startswith("Alias for field") or None


def setup(app):
    app.connect("autodoc-skip-member", skip_fields)

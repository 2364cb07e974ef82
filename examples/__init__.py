"""Three example studies. Without this file, an installed package named `examples` would take precedence."""

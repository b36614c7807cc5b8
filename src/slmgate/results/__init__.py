"""The results that commands return and reports show. Field names are the keys of the JSON output."""

import lazy_loader

# __init__.pyi lists the types that can be imported from here.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

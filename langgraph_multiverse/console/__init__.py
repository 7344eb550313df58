"""The Multiverse Console, and the report that shows a run as it does. The web server loads only for `serve`."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

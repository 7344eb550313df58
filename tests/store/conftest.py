from tests.support.savers import location, saver, unmasked

__all__ = ["location", "saver", "unmasked"]

"""Every use of a framework's private API. `tests/test_internals.py` guards each of them."""

"""The built-in drivers. Each is registered in `BUILT_IN`, in cell/driver.py."""

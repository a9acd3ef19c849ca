"""The driver `ray_data`."""

"""What runs inside an attempt. Imports only the standard library and the cell's engine."""

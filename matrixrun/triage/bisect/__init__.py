"""`matrixrun bisect`: finds the first commit or release at which a cell fails."""

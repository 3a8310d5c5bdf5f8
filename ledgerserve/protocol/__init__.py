"""The plain structs that cross a boundary, the settings and the errors."""

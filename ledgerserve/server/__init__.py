"""HTTP only: the app, its middleware, and the routes of each dialect."""

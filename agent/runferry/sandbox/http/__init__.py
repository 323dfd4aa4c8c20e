"""What every call goes through on its way to a route."""

"""`Template.load`."""

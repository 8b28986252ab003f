"""Rules 6 and 8: whether the template, a child or an object from outside keeps what is made."""

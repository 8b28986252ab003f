"""Rules 3 and 4: works out the key of a request from the calls and loops that lead to it."""

"""The checks: small registered functions, one file for each family."""

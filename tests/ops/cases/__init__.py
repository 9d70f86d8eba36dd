"""The operator table, a module for each family. See tests/support/cases.py for a row."""

"""Support for the tests of every package. Nothing here is installed."""

"""The stores: the only code that calls the driver."""

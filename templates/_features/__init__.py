"""What is built on the engine. Each takes part in calls as a `Plugin`, or in loading as an `Offer`."""

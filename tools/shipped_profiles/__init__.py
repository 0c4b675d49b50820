"""Makes the shipped profiles from `profiles/measurements`, whose README has the method."""

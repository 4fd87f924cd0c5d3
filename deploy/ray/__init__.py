"""Running each role as a Ray actor. Only this folder imports Ray."""

"""From a config file to a started or resumed run."""

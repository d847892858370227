"""One package for each framework; each is a `gradpdb.model.Backend`."""

"""What DomainBed and SubpopBench have in common, since the second grew out of the first."""

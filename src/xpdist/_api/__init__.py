"""The public calls: they check their arguments, bind the measure, and hand blocks of rows to an engine."""

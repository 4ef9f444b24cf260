"""The trusted side: inputs, oracle, comparison and verdict. It never imports candidate code."""

"""The variable-rate codec for signals. Inside it, a block is `[channels, T]` in float64."""

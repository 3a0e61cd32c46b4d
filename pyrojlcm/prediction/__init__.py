"""Class probabilities, risks, marker forecasts and curves, for fitted and new subjects."""

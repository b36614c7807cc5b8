"""Building, comparing and measuring the artifact that ships."""

"""Places on the Earth."""

LATITUDES = ("latitude", "lat", "latitudes", "lats", "nav_lat", "XLAT")
LONGITUDES = ("longitude", "lon", "longitudes", "lons", "nav_lon", "XLONG")

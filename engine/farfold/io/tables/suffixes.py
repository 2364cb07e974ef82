"""File suffixes by table format. The module has no imports, so it does not delay the start of the command line."""

PARQUET_SUFFIXES = {".parquet", ".pq", ".parq", ".geoparquet"}
WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
VECTOR_SUFFIXES = {".gpkg", ".shp", ".geojson", ".json", ".fgb", ".kml", ".zip"}
RASTER_SUFFIXES = {".tif", ".tiff", ".vrt", ".img", ".asc", ".nc"}
UNSUPPORTED_SUFFIXES = {*RASTER_SUFFIXES, ".rds", ".rdata", ".dbf", ".shx", ".pdf", ".docx"}
TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".gz", ".bz2", *PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES, *VECTOR_SUFFIXES}

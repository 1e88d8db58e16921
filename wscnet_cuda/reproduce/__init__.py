"""The papers' tables, and the runs that fill them. Only `runner` loads torch."""

from wscnet_cuda.reproduce import scanobjectnn, wsc_net

TABLES = {**wsc_net.TABLES, **scanobjectnn.TABLES}

from .reports import report as report
from .server import serve as serve

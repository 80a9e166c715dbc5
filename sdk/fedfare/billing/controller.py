"""`python -m fedfare.billing.controller`. It is here because billing may not import the pages."""

from functools import partial

from fedfare_billing.controller.main import main
from fedfare_dashboard.run_report import run_report

if __name__ == "__main__":
    main(partial(run_report, read_price_files=False))

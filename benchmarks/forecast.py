"""Times `fedfare forecast` on bare numbers, beside the start of `fedfare --help`."""

from tempfile import TemporaryDirectory

from benchmarks.local_run import command_seconds


def main() -> None:
    with TemporaryDirectory() as folder:
        seconds = {
            "--help": command_seconds("--help"),
            "forecast": command_seconds("forecast"),
            "forecast --html": command_seconds("forecast", "--html", f"{folder}/forecast.html"),
        }
    for name, median in seconds.items():
        print(f"fedfare {name:16} {median:5.2f} s  {median / seconds['--help']:4.1f} × --help")


if __name__ == "__main__":
    main()

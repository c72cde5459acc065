import argparse
from pathlib import Path

from . import domains, many_nodes, one_node


def existing(text: str) -> Path:
    path = Path(text).resolve()
    if not path.exists():
        raise argparse.ArgumentTypeError(f"{path} does not exist")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(prog="hack/bench")
    commands = parser.add_subparsers(dest="command", required=True)
    node = commands.add_parser("node")
    for flag in ("--driver-root", "--go", "--go-hook"):
        node.add_argument(flag, type=existing)
    commands.add_parser("cluster").add_argument("--nodes", type=int, nargs="+", default=[100, 1000])
    commands.add_parser("domains").add_argument("--nodes", type=int, nargs="+", default=[200, 2000])
    options = parser.parse_args()

    if options.command == "cluster":
        many_nodes.run(sorted(options.nodes))
    elif options.command == "domains":
        domains.run(sorted(options.nodes))
    elif bool(options.go) != bool(options.go_hook) or (options.go and not options.driver_root):
        parser.error("--go needs --go-hook, which is its nvidia-cdi-hook, and --driver-root")
    else:
        one_node.run(options.driver_root, (options.go, options.go_hook) if options.go else None)


main()

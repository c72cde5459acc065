import argparse
from pathlib import Path

from . import domains, effects, growth, install, many_nodes, one_node
from .drivers import GoDriver


def existing(text: str) -> Path:
    path = Path(text).resolve()
    if not path.exists():
        raise argparse.ArgumentTypeError(f"{path} does not exist")
    return path


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="hack/bench")
    commands = parser.add_subparsers(dest="command", required=True)
    own = {name: commands.add_parser(name) for name in ("node", "effects", "install", "growth", "cluster")}
    for command in own.values():
        command.add_argument("--runs", type=int, default=3)
    for name, flags in [
        ("node", ["--driver-root", "--go", "--go-hook"]),
        ("effects", ["--go", "--go-hook"]),
        ("install", ["--go-chart"]),
        ("cluster", ["--earlier"]),
    ]:
        for flag in flags:
            own[name].add_argument(flag, type=existing)
    own["install"].add_argument("--driver-root", type=existing, required=True)
    for name, parts in [("node", one_node.PARTS), ("growth", growth.PARTS), ("cluster", many_nodes.PARTS)]:
        own[name].add_argument("--only", nargs="+", choices=parts, default=parts)
    own["cluster"].add_argument("--nodes", type=int, nargs="+", default=[100, 1000])
    commands.add_parser("domains").add_argument("--nodes", type=int, nargs="+", default=[200, 2000])

    options = parser.parse_args(namespace=argparse.Namespace(go=None, go_hook=None))
    if bool(options.go) != bool(options.go_hook):
        parser.error("--go and --go-hook, which is its nvidia-cdi-hook, need each other")
    return options


def main() -> None:
    options = parse()
    go = GoDriver(options.go, options.go_hook) if options.go else None
    match options.command:
        case "node":
            one_node.run(options.driver_root, go, options.only, options.runs)
        case "effects":
            effects.run(go, options.runs)
        case "install":
            install.run(options.driver_root, options.go_chart, options.runs)
        case "growth":
            growth.run(options.only, options.runs)
        case "cluster":
            many_nodes.run(sorted(options.nodes), options.earlier, options.only, options.runs)
        case _:
            domains.run(sorted(options.nodes))


main()

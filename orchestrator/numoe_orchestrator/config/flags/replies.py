"""The flags that say how replies are made, where a request does not. This imports nothing that is slow."""

from argparse import ArgumentParser
from pathlib import Path

from numoe_orchestrator.config.choices import REASONING_FORMATS
from numoe_orchestrator.config.flags.parsing import logit_bias, number, sampler_letters, text, unescaped


def add_reply_flags(parser: ArgumentParser) -> None:
    _add_ending_flags(parser)
    _add_template_flags(parser)
    _add_sampling_flags(parser)
    add_diffusion_flags(parser)


def _add_ending_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("replies, where a request does not say").add_argument
    add("-n", "--predict", "--n-predict", type=number(-2), metavar="N", help="the most tokens (default: any number)")
    add("--ignore-eos", action="store_true", help="go on after the end of a turn")
    add("-r", "--reverse-prompt", type=unescaped, action="append", metavar="TEXT", help="a stop string")
    add("--grammar", type=text, metavar="GBNF", help="a grammar that the reply must match")
    add("--grammar-file", type=Path, metavar="FILE", help="the same, from a file")
    add("-j", "--json-schema", type=text, metavar="JSON", help="a JSON Schema that the reply must match")
    add("-jf", "--json-schema-file", type=Path, metavar="FILE", help="the same, from a file")


def _add_template_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("chat template and reasoning").add_argument
    add("--chat-template", type=text, metavar="JINJA", help="instead of the model's own")
    add("--chat-template-file", type=Path, metavar="FILE", help="the same, from a file")
    add("--chat-template-kwargs", type=text, metavar="JSON", help='its variables, like {"enable_thinking": false}')
    add("-rea", "--reasoning", type=str.lower, choices=("on", "off", "auto"), help="sets enable_thinking")
    add("--reasoning-effort", type=text, metavar="LEVEL", help="sets reasoning_effort")
    add("--reasoning-format", type=str.lower, choices=REASONING_FORMATS, help="none leaves the reasoning in the text")
    add("--reasoning-budget", type=number(-1), metavar="N", help="the most tokens of reasoning (default: any number)")
    add("--reasoning-budget-message", type=text, metavar="TEXT", help="the last words of reasoning that is cut short")


def _add_sampling_flags(parser: ArgumentParser) -> None:
    """Each flag's destination is its field of `Sampling`."""
    add = parser.add_argument_group("sampling, where a request does not say").add_argument
    add(
        "--temp",
        "--temperature",
        dest="temperature",
        type=float,
        metavar="T",
        help="0 is greedy (default: the file's, or 0.8)",
    )
    add("--top-k", type=number(-1), metavar="N", help="0 is off (default: 40)")
    add("--top-p", type=float, metavar="P", help="1 is off (default: 0.95)")
    add("--min-p", type=float, metavar="P", help="0 is off (default: 0.05)")
    add("--typical", "--typical-p", dest="typical_p", type=float, metavar="P", help="default: 1, which is off")
    add("--top-n-sigma", type=float, metavar="X", help="default: -1, which is off")
    add("--xtc-probability", type=float, metavar="P", help="default: 0, which is off")
    add("--xtc-threshold", type=float, metavar="P", help="default: 0.1")
    add("--repeat-penalty", type=float, metavar="X", help="default: 1")
    add("--frequency-penalty", type=float, metavar="X", help="default: 0")
    add("--presence-penalty", type=float, metavar="X", help="default: 0")
    add("--repeat-last-n", type=number(-1), metavar="N", help="tokens that the penalties see (default: 64)")
    add("--dry-multiplier", type=float, metavar="X", help="default: 0, which is off")
    add("--dry-base", type=float, metavar="X", help="default: 1.75")
    add("--dry-allowed-length", type=number(0), metavar="N", help="default: 2")
    add("--dry-penalty-last-n", type=number(-1), metavar="N", help="default: -1, which is 8192")
    add(
        "--dry-sequence-breaker",
        dest="dry_sequence_breakers",
        type=_breaker,
        action="append",
        metavar="TEXT",
        help="replaces the default breakers; none is none",
    )
    add("--mirostat", type=number(0, 2), metavar="N", help="its version (default: 0, which is off)")
    add("--mirostat-ent", dest="mirostat_tau", type=float, metavar="X", help="default: 5")
    add("--mirostat-lr", dest="mirostat_eta", type=float, metavar="X", help="default: 0.1")
    add("--samplers", type=text, metavar="A;B", help="those that run, in their order")
    add("--sampler-seq", dest="samplers", type=sampler_letters, metavar="LETTERS", help="the same (default: edskypmxt)")
    add(
        "-l", "--logit-bias", type=logit_bias, action="append", metavar="TOKEN+BIAS", help="is added to a token's logit"
    )
    add("-s", "--seed", type=number(-1, (1 << 64) - 1), metavar="N", help="default: random")


def _breaker(word: str) -> str:
    return "" if word == "none" else unescaped(word)


def add_diffusion_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("diffusion models").add_argument
    add("--diffusion-steps", type=number(1, 4096), metavar="N", help="for a canvas (default: 128 with masks, else 48)")
    add(
        "--diffusion-algorithm",
        type=number(0, 4),
        metavar="N",
        help="fills masks by 0 chance, 1 entropy, 2 margin, 3 a random order, 4 probability (default)",
    )
    add("--diffusion-block-length", type=number(0), metavar="N", help="masks are filled block by block (default: 32)")
    add("--diffusion-eps", type=float, metavar="X", help="instead of blocks: time falls from 1 to this")
    add("--diffusion-alg-temp", type=float, metavar="T", help="adds chance to the order (default: 0)")

"""Tell a user who gave a selector in the wrong way how this command takes one."""

from typing import Any

from typer.core import TyperCommand


class CommandWithSelectorHints(TyperCommand):
    """Some commands take selectors as arguments and others after `--select`, so it is easy to use the wrong form."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse as usual, but explain an extra argument or an unknown `--select`."""
        if ctx.resilient_parsing:  # The shell is completing a word.
            return super().parse_args(ctx, args)
        has_select_option = any("--select" in parameter.opts for parameter in self.params)
        has_selector_argument = any(str(parameter.name).startswith("selector") for parameter in self.params)
        if has_selector_argument and "--select" in args and "--" not in args:
            ctx.fail(f"{self.name} has no --select. Put the name or glob right after the checkpoint.")
        if not has_select_option:
            return super().parse_args(ctx, args)
        ctx.allow_extra_args = True
        extra = super().parse_args(ctx, args)
        if extra and "://" in extra[0]:
            ctx.fail(f"The argument {extra[0]} is one too many.")
        if extra:
            from ckptool.text import quote_for_shell

            word = quote_for_shell(extra[0])
            ctx.fail(f"The argument {word} is one too many. To choose tensors, use --select {word}.")
        return extra

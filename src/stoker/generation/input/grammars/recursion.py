"""Orders the rules of a Lark grammar, and turns their recursion into repetition where it can."""

Tokens = list[str]

NOTHING = r"/[^\s\S]/"
_MAX_INLINED = 1 << 16  # tokens


def is_name(token: str) -> bool:
    return token[0].isalnum() or token[0] in "_%"


def without_edge_recursion(rules: dict[str, Tokens]) -> dict[str, Tokens]:
    """Rewrites recursion at the start or end of an alternative. Raises ValueError if left recursion remains.

    Unrolled, left recursion would have the lexer try every depth at once, and exceed its limits during a reply.
    """
    options = _inlined({name: _alternatives(body) for name, body in rules.items()})
    leading = {
        name: [_leading(one) for one in own if _leading(one) in rules and _first(one) != name]
        for name, own in options.items()
    }
    seen: set[str] = set()
    for name in dependency_order(leading | {"%": list(rules)}, "%")[:-1]:
        if not seen.issuperset(leading[name]):
            raise ValueError(f"the left recursion of {name!r} is too indirect")
        seen.add(name)
    return {name: _as_repetition(name, own) for name, own in options.items()}


def _inlined(options: dict[str, list[Tokens]]) -> dict[str, list[Tokens]]:
    """Makes left recursion through one other rule direct, as in `value: sum | INT` with `sum: value "+" value`."""
    firsts = {name: set(map(_first, own)) for name, own in options.items()}
    inlined: dict[str, list[Tokens]] = {name: [] for name in options}
    size = 0
    for name, own in options.items():
        for option in own:
            other = _first(option)
            is_mutual = name in firsts.get(other, ()) and other not in firsts[other]
            for start in options[other] if is_mutual else [option[:1]]:
                inlined[name].append(start + option[1:])
                if (size := size + len(start) + len(option)) > _MAX_INLINED:
                    raise ValueError("its rules are too long")
    return inlined


def _first(option: Tokens) -> str:
    """Returns the first token, unless a quantifier follows it."""
    return "" if not option or (option[1:] and option[1][0] in "?*+~{") else option[0]


def _leading(option: Tokens) -> str:
    """Returns the first token that does not open a group."""
    return next((token for token in option if token not in ("(", "[")), "")


def _as_repetition(name: str, options: list[Tokens]) -> Tokens:
    """Groups the alternatives by the ends at which they refer to `name`, as the operators of an expression."""
    kinds: dict[tuple[bool, bool], list[Tokens]] = {}
    for option in options:
        left = _first(option) == name and len(option) > 1
        right = option[-1:] == [name]
        kinds.setdefault((left, right), []).append(option[left : len(option) - right])
    if set(kinds) == {(False, False)}:
        return join_alternatives(options)
    base, suffix, prefix, infix = (
        ["(", *join_alternatives(kinds.get((left, right), [[NOTHING]])), ")"]
        for right in (False, True)
        for left in (False, True)
    )
    operand = [*prefix, "*", *base, *suffix, "*"]
    return [*operand, "(", *infix, *operand, ")", "*"] if (True, True) in kinds else operand


def _alternatives(body: Tokens) -> list[Tokens]:
    options: list[Tokens] = [[]]
    depth = 0
    for token in body:
        depth += (token in ("(", "[")) - (token in (")", "]"))
        if token == "|" and not depth:
            options.append([])
        else:
            options[-1].append(token)
    return options


def join_alternatives(options: list[Tokens]) -> Tokens:
    return [token for option in options for token in ("|", *(option or ['""']))][1:]


def dependency_order(rules: dict[str, Tokens], start: str) -> list[str]:
    """Orders the rules that `start` needs, so that each follows those that it uses, except through recursion."""
    order = []
    seen = {start}
    stack = [(start, filter(is_name, rules[start]))]
    while stack:
        if (name := next((one for one in stack[-1][1] if one not in seen), None)) is None:
            order.append(stack.pop()[0])
        elif name not in rules:
            raise ValueError(f"{name!r} is not defined")
        else:
            seen.add(name)
            stack.append((name, filter(is_name, rules[name])))
    return order

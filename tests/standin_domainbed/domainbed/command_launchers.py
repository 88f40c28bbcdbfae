REGISTRY = {"dummy": lambda commands: print(*commands, sep="\n")}

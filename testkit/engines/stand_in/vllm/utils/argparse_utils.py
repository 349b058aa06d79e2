from argparse import ArgumentParser


class FlexibleArgumentParser(ArgumentParser):
    def parse_args(self, args):
        parsed = super().parse_args(args)
        parsed.words = list(args)
        return parsed

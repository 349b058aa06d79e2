from argparse import ArgumentParser

FlexibleArgumentParser = ArgumentParser

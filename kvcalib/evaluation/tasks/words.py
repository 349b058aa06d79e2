"""The words that retrieval's text is made from."""

NAMES = (
    "Alice", "Carlos", "Diana", "Emma", "Felix", "Grace", "Hugo", "Ivan", "Julia", "Leo", "Maya",
    "Nora", "Oscar", "Paula", "Victor", "Zoe",
)  # fmt: skip

# Each key, and the values that it may have. In a row, each is of another kind: among values of one
# kind, a small model misses distant ones even with a 16-bit cache, and any rounding tips it.
FACTS = {
    "the animal that {name} keeps is the": (
        "camel dolphin eagle giraffe leopard otter parrot penguin squirrel tiger turtle zebra"
    ),
    "the colour that {name} likes is": (
        "beige brown crimson indigo maroon pink purple scarlet teal turquoise violet yellow"
    ),
    "the country that {name} visited is": (
        "Belgium Brazil Chile Egypt Iceland Kenya Mexico Morocco Nepal Peru Portugal Thailand"
    ),
    "the dish that {name} cooks is": (
        "chili curry noodles pancakes pasta pizza porridge salad soup stew sushi tacos"
    ),
    "the flower that {name} picked is the": (
        "carnation daisy iris jasmine lavender lilac lily lotus orchid poppy sunflower tulip"
    ),
    "the fruit that {name} grows is the": (
        "avocado banana cherry coconut grape lemon mango melon peach pear pineapple plum"
    ),
    "the instrument that {name} plays is the": (
        "accordion banjo cello clarinet drum flute guitar harp piano saxophone trumpet violin"
    ),
    "the language that {name} speaks is": (
        "Arabic Danish Dutch Finnish Greek Hebrew Hindi Hungarian Korean Polish Russian Turkish"
    ),
    "the metal that {name} collects is": (
        "aluminum brass bronze chromium cobalt copper nickel platinum steel titanium tungsten zinc"
    ),
    "the sport that {name} enjoys is": (
        "baseball boxing cricket cycling golf hockey rugby skiing surfing tennis volleyball polo"
    ),
    "the subject that {name} studies is": (
        "algebra anatomy astronomy biology chemistry economics geology geometry law philosophy "
        "physics psychology"
    ),
}

# One from each makes a sentence to go between the facts.
SENTENCE = (
    ("The", "A", "One", "Another"),
    ("baker", "child", "doctor", "driver", "farmer", "painter", "sailor", "teacher", "traveller"),
    ("asked about", "came back to", "looked at", "sat beside", "waited near", "walked past"),
    ("the busy", "the distant", "the empty", "the narrow", "the old", "the quiet", "the small"),
    ("bridge", "field", "garden", "harbour", "market", "river", "road", "school", "station"),
    ("after lunch", "at night", "before the rain", "for a while", "in the morning"),
)

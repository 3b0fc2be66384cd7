"""What the recall probes say: one set of words for making choices, and one for the test.

A conversion sees neither. The sets share no sentence, subject or answer.
"""

from typing import NamedTuple


class Wordings(NamedTuple):
    """A fact is "The", a subject, a predicate and a noun. Any noun suits any predicate."""

    codes: tuple[tuple[str, str], ...]  # a sentence to plant, and the prompt that asks for its code
    subjects: str  # words between spaces, as the nouns are
    predicates: tuple[str, ...]
    nouns: str
    fact_prompt: str  # in place of "The"
    quote_prompt: str


_VALIDATION = Wordings(
    codes=(
        (" The locker opens with {}.", " As noted, the locker opens with"),
        (" Our parcel was tracked as {} by the depot.", " Our parcel was tracked as"),
        (" The raffle was won by ticket {}.", " Which ticket won? The raffle was won by ticket"),
        (" His library card bears the digits {}.", " Again, his library card bears the digits"),
        (" The water meter read {} in the spring.", " We know that the water meter read"),
        (" Quote booking {} at the front desk.", "\nWhat do I say at the desk? Quote booking"),
        (" The engine is stamped {} on one side.", " To repeat, the engine is stamped"),
        (" Her lucky number has always been {}.", " Her lucky number has always been"),
    ),
    subjects="""
        architect baker barber blacksmith bookbinder brewer butcher carpenter cashier chemist
        cobbler conductor courier dentist diver drummer electrician engraver florist forester
        glazier goldsmith grocer hatter innkeeper janitor jeweller jockey juggler lifeguard mason
        mechanic midwife miller miner nurse optician plumber porter potter ranger referee
        saddler sculptor surveyor tanner usher waiter
    """,
    predicates=(
        "came home from the fair with a",
        "has always been afraid of the neighbour's",
        "spent the whole winter sketching a",
        "swapped a week's wages for a",
        "told the children a long story about a",
        "found under the floorboards a tiny silver",
        "decorated the wedding cake with a sugar",
        "lost a bet and had to dress up as a",
        "sewed onto the flag a bright green",
        "was woken at dawn by a falling",
        "asked for nothing in return but a",
        "wrote a sad poem about a",
    ),
    nouns="""
        badger balloon banjo barrel beetle blanket bucket cabbage camel candle carrot chimney
        cricket cushion dolphin donkey falcon feather flute giraffe goose hammer helmet kettle
        ladder lemon lizard magnet melon mitten monkey necklace peach pelican pillow pumpkin rabbit
        ribbon sandal shovel snail spider teapot tiger tulip turnip wagon whistle
    """,
    fact_prompt="\nRemember that the",
    quote_prompt="\nTo quote from above:",
)

_TEST = Wordings(
    codes=(
        (
            " The pass key is {0}. Remember it. {0} is the pass key.",
            " What is the pass key? The pass key is",
        ),
        (" The secret number for today is {}.", " Once again, the secret number for today is"),
        (
            " Maria wrote her badge PIN, {}, on a napkin.",
            " Recall that Maria wrote her badge PIN,",
        ),
        (
            " To unlock the gate, dial {} and wait.",
            "\nQ: How do I unlock the gate?\nA: To unlock the gate, dial",
        ),
        (" The invoice for the roof came to {} crowns.", " The invoice for the roof came to"),
        (" Tune the radio to channel {} after dark.", " As I said, tune the radio to channel"),
        (" The stolen bicycle had frame number {}.", " The stolen bicycle had frame number"),
        (" Exactly {} bricks went into the tower.", "\nHow many bricks are in the tower? Exactly"),
    ),
    subjects="""
        accountant acrobat archivist astronomer auctioneer banker beekeeper botanist boxer captain
        caretaker chauffeur clockmaker coachman cook dancer detective farmer ferryman firefighter
        fisherman gardener geologist harpist historian hunter inspector judge lawyer librarian
        locksmith magician mayor painter pharmacist photographer pianist pilot postman printer
        sailor shepherd surgeon tailor teacher translator violinist weaver
    """,
    predicates=(
        "keeps in the attic an old wooden",
        "once dreamed of being chased by a giant",
        "painted on the kitchen door a yellow",
        "inherited from a distant aunt a",
        "never travels without a small toy",
        "buried at the end of the garden a",
        "won first prize with a photograph of a",
        "has on one shoulder a tattoo of a",
        "carved out of a block of ice a",
        "sent the queen a birthday card showing a",
        "hid the spare key inside a plastic",
        "named the new boat after a",
    ),
    nouns="""
        banana basket beaver bonnet bottle broom butterfly cactus canoe cherry compass crab
        cucumber dragon drum fox frog glove goat guitar hedgehog kangaroo lantern leopard lobster
        mirror mushroom panda parrot peacock pear penguin piano pineapple potato rocket saddle
        scarf shark slipper spoon squirrel swan tomato tractor trumpet turtle zebra
    """,
    fact_prompt="\nAs was mentioned earlier, the",
    quote_prompt="\nAn earlier passage reads:",
)

WORDINGS = {"validation": _VALIDATION, "test": _TEST}

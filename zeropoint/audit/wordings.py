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
    more_predicates: tuple[str, ...] = ()

    def distinct(self) -> "Wordings":
        """With a predicate for each subject, so that no two facts of a text compete."""
        return self._replace(predicates=self.predicates + self.more_predicates, more_predicates=())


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
    more_predicates=(
        "tripped in the dark hallway over a",
        "smuggled across the border a stuffed",
        "ordered from a catalogue an enormous",
        "scratched into the school desk a crooked",
        "balanced on the mantelpiece a glass",
        "mistook the distant lighthouse for a",
        "wrapped in brown paper a second-hand",
        "fished out of the canal a muddy",
        "hung above the cradle a knitted",
        "paid the rent last month with a",
        "folded the restaurant bill into a paper",
        "refuses to share a room with any",
        "brought to the funeral a purple",
        "left on the night train a valuable",
        "composed a cheerful song in praise of the",
        "propped the cellar window open using a",
        "saw in the clouds the shape of a",
        "was fined for stealing a",
        "printed on every business card a little",
        "donated to the village museum a broken",
        "argued all evening about the price of a",
        "dropped down the well a golden",
        "trimmed the hedge to resemble a",
        "received by post an unwanted",
        "chose as the family emblem a crowned",
        "blames every misfortune on a cursed",
        "dug up on the beach a petrified",
        "forgot to insure the precious",
        "pinned to the hat a felt",
        "baked a loaf that looked like a",
        "sold the farm in order to buy a",
        "locks in the safe each night a",
        "frightened the bishop with a rubber",
        "moulded from river clay a lopsided",
        "hopes to be reborn as a",
        "juggled three plates and one",
    ),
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
    more_predicates=(
        "pulled from the burning shed a scorched",
        "embroidered on a napkin a smiling",
        "won at the carnival an inflatable",
        "glued to the dashboard a miniature",
        "was bitten in a nightmare by a",
        "offered the ambassador a chocolate",
        "keeps on the desk a paperweight shaped like a",
        "spotted through the telescope a floating",
        "wore to the opera a brooch in the form of a",
        "left in the will nothing except a",
        "built from matchsticks a life-sized",
        "hauled up the mountain a heavy",
        "doodled in the margin a grinning",
        "rescued from the flood a soggy",
        "advertised in the newspaper for a missing",
        "put on top of the roof a copper",
        "claims to have once swallowed a whole",
        "borrowed and never returned the cousin's",
        "gave a long lecture on the history of the",
        "sleeps every night beside a woollen",
        "stamped each envelope with a red",
        "unpacked the crate and discovered a",
        "bid a fortune at auction for a porcelain",
        "threw overboard during the storm a",
        "entered the parade disguised as a",
        "cut from black cardboard a flat",
        "grew up believing in a magic",
        "displays in the shop window a mechanical",
        "was sued for damaging a rare",
        "traded the family car for a",
        "shaped the sandcastle like a",
        "tied to the kite a striped",
        "apologised to the council for the stray",
        "engraved inside the ring a tiny",
        "ends every bedtime tale with a talking",
        "placed on the altar a marble",
    ),
)

WORDINGS = {"validation": _VALIDATION, "test": _TEST}

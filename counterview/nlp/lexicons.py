"""Word lists, grouped by purpose.

A word set is a `frozenset` of lowercase tokens. A phrase pattern is a string such as "a|b c", for
`TokenStream.consume_phrase`; its tokens are separated as `tag_tokens` separates them ("what 's").
"""


def make_word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# Tagging and inflection

SPELLING_NORMALIZATIONS = {
    "u": "you",
    "r": "are",
    "teh": "the",
    "ppl": "people",
    "lefthand": "left",
    "righthand": "right",
}
INFINITIVE_AUXILIARIES = make_word_set("do does did can could will would may might should must")
TO_INFINITIVE_VERBS = make_word_set("help try seem appear want use design prepare wait begin start")
VOWEL_SOUND_EXCEPTIONS = make_word_set("suv rv lcd led mp3 usher")  # these take "an", but inflect gives "a"
MASS_NOUNS = make_word_set(
    """water grass snow sand ice smoke steam fog rain food meat rice bread cheese broccoli lettuce milk coffee juice
    wine sauce furniture luggage clothing jewelry equipment vegetation foliage graffiti traffic trash hair fur"""
)

# Concreteness. No bundled dictionary marks it, so these are the most frequent non-object nouns in text about images.

IMAGE_NOUNS = make_word_set("image photo photograph picture pic img frame scene shot snapshot screenshot")
REGION_NOUNS = make_word_set(
    """left right top bottom side half part corner edge center centre middle front back rear end background foreground
    backdrop distance area region section portion place spot space view angle surroundings setting horizon world"""
)
ATTRIBUTE_NOUNS = make_word_set(
    """color colour shade hue tone shape size height width length depth weight age name kind type sort breed brand make
    model style design pattern texture material number amount count total average price cost value score rate level
    limit speed temperature pressure gender species look gaze pose posture gesture mood feel vibe atmosphere weather
    climate wind air lighting contrast focus detail feature aspect state status origin flavor flavour taste smell"""
)
ABSTRACT_NOUNS = make_word_set(
    """thing object item stuff one something anything everything nothing subject topic theme content context purpose
    reason cause effect result meaning message idea point sense fact truth answer question option choice problem issue
    risk danger error mistake way use role job task goal process method step event time day night year date season
    moment hour history story life nature culture word text title caption letter language lot variety couple rest group
    glimpse touch bit example case order turn need chance trend data revenue profit capital lifespan diet habitat
    party sport game work fun viewer photographer artist author user motion action calorie other row"""
)
NON_CONCRETE_NOUNS = IMAGE_NOUNS | REGION_NOUNS | ATTRIBUTE_NOUNS | ABSTRACT_NOUNS
ABSTRACT_SUFFIXES = ("tion", "sion", "ness", "ity", "ment", "ence", "ance", "ism", "ship", "hood", "ogy")
ABSTRACT_SUFFIX_EXCEPTIONS = make_word_set(
    """television station mansion lotion decoration vegetation harness city monument pavement ornament instrument
    equipment apartment garment condiment fence ambulance appliance entrance ship spaceship hood"""
)

# Assertion scope in captions. A noun in the scope of one of the first four cues is not asserted to be present.

NEGATION_CUES = make_word_set(
    "no not n't never neither nor none without lack lacks lacking devoid absence cannot instead"
)
HYPOTHETICAL_CUES = make_word_set("if unless whether would should must imagine try consider recommend")
COMPARISON_CUES = make_word_set("like resemble resembles resembling reminiscent than")
QUOTATION_CUES = make_word_set("reads read says say reading saying titled labeled labelled")
SCOPE_TERMINATORS = make_word_set("but only just although though however while yet ;")
ABSENCE_PREDICATES = make_word_set("absent missing")
PRESENCE_PREDICATES = make_word_set("visible present shown there in")
POSSESSION_VERBS = make_word_set("has have wears wear wearing")
POSSESSIVE_DETERMINERS = make_word_set("his her its their 's")

# Prompt segmentation

AUXILIARIES = make_word_set("is are was were do does did has have can could would will should")
WH_WORDS = make_word_set("what whats which where wheres who whose why how when")
FILLER_PHRASES = (
    "please|pls|here|exactly|actually|as seen|as shown|at all|for me|right now|thanks|thank you"
    "|by any chance|maybe|perhaps|really|of the screen|in here|in this one|roughly|approximately"
)
IMAGE_PREPOSITION_PHRASES = "in|of|within|from|based on|judging by|according to|looking at|look at|when you look at"
VIEWER_PHRASES = "my|our|your|the viewer 's|the camera 's|a viewer 's"
GREETING_PHRASES = "hey|hi|hello|ok|okay|so|and|but|now|also|well|then|um|hmm|quick question|question|,"
INDIRECT_QUESTION_PHRASES = (
    "can you|could you|would you|do you|tell me|let me know|check|confirm|verify|determine|say|agree|think|know"
    "|i wonder|i want to know|i need to know|i 'd like to know|is it true|is it correct|is it the case|am i right"
    "|i think|i believe|i guess|am i correct|is it right|i was wondering|i 'm wondering"
    "|just wondering|any idea|happen to"
)
TAG_QUESTION_PHRASES = (
    "correct|right|yes|true|is that right|is that correct"
    "|is n't it|is n't he|is n't she|are n't they|is n't there|are n't there"
)
FORMAT_COMMAND_PHRASES = (
    "answer|reply|respond|choose|select|pick|options|choices|use|give|say|just|only|one word|in one word"
)
FORMAT_INSTRUCTION_WORDS = make_word_set("answer reply respond options option choices choose word")
SHORT_ANSWER_WORDS = make_word_set("word phrase letter yes true number")
STYLE_INSTRUCTION_WORDS = make_word_set("be brief briefly concise short keep it specific honest look carefully closely")
VERIFICATION_WORDS = make_word_set("verify true false correct accurate right yes no agree")
VERIFICATION_CONTEXT_WORDS = make_word_set(
    "is this that it the following statement sentence claim or do you / , not am i y n just only a simple verify check"
)

# Intent

UNRELATED_TASK_WORDS = make_word_set(
    """story tale poem poetry haiku limerick sonnet song lyric rap joke riddle essay slogan ad advertisement tweet email
    funny witty creative fictional imagine suppose pretend assume invent hypothetically roleplay voice recipe advice
    advise suggest recommend code markdown python javascript html css sql latex json yaml xml csv transcribe transcript
    transcription ocr extract translate translation solve calculate rewrite rephrase repeat"""
)
LANGUAGE_NAMES = make_word_set(
    "chinese spanish french german italian portuguese russian japanese korean arabic hindi dutch"
)
DESCRIPTION_WORDS = make_word_set("describe description caption alt alt-text summarize summarise")
OCR_WORDS = make_word_set("say says read reads written text word words spell")
GENERIC_QUESTION_WORDS = make_word_set(
    "if would should could may might will i we usually typically generally normally ever function symbolize"
)
DEICTIC_WORDS = make_word_set("this these those here there he she they his her their see shown visible happening going")
SEMANTICS_CHANGING_WORDS = make_word_set(
    "mirror flip rotate upside turn ignore except exclude opposite mean instead his her him their normally usually"
)
VIEWPOINT_NOUNS = make_word_set("perspective point viewpoint")
IMAGE_SELECTOR_WORDS = make_word_set(
    "first second third fourth last other previous next left right top bottom both each which"
)

# Presuppositions

PRESUPPOSITION_BLOCKERS = make_word_set("""no not n't missing absent without word or any " “ '""")
NON_PRESUPPOSED_NOUNS = make_word_set(  # these exist whether or not they are visible, or denote the image itself
    """sky sun moon planet earth universe ground light camera landmark painting drawing illustration cartoon meme poster
    chart graph diagram figure map document page"""
)

# Existence

IMAGE_PHRASES = "|".join(
    f"{determiner}{noun}" for determiner in ("the ", "this ", "that ", "my ", "") for noun in IMAGE_NOUNS
)
EXISTENTIAL_PHRASES = (
    "is there|are there|there is|there are|there 's|see|spot|find|notice|you see|you can see|can i see"
)
CONTAINMENT_PHRASES = "show|shows|contain|contains|have|has|include|includes|feature|features|depict|depicts"
VISIBILITY_PHRASES = "visible|present|shown|seen|found|pictured|depicted|appear|appears|anywhere|somewhere|hiding"

# Spatial relations

DIRECTION_BY_WORD = {
    **dict.fromkeys(make_word_set("left left-hand leftmost"), "left"),
    **dict.fromkeys(make_word_set("right right-hand rightmost"), "right"),
    **dict.fromkeys(make_word_set("upper top above over higher highest high up"), "upper"),
    **dict.fromkeys(make_word_set("lower bottom below beneath under underneath low lowest down"), "lower"),
}
LINKING_PHRASES = (  # between a subject and its locative phrase
    f"{VISIBILITY_PHRASES}|is|are|'s|be|to be|sit|sits|lie|lies|stand|stands|located|positioned|placed|situated|parked"
    "|sitting|standing|lying|hanging|mostly|mainly|directly|just|slightly|more|most|further|farther|furthest|farthest"
    "|a bit|a little|flying|floating|resting|seated|mounted|hung|hang|hangs|way|all the way"
)
LOCATIVE_PREPOSITION_PHRASES = (
    "on|in|at|to|near|toward|towards|within|close to|closer to|closest to|nearer|nearer to|nearest"
)
VERTICAL_PREPOSITION_PHRASES = "above|over|below|beneath|under|underneath"
COMPARATIVE_PHRASES = (
    "higher|higher up|high up|lower|lower down|low down|further up|farther up|further down|farther down"
    "|leftmost|rightmost|highest|lowest"
)
REGION_PHRASES = "side|hand side|half|part|portion|area|region|section|edge"
REFERENCE_MARKER_PHRASES = "than|relative to|in relation to|compared to|compared with|with respect to"
CONTAINER_NOUNS = make_word_set(  # "the left side of a room" is inside it, whereas "of a cup" is beside it
    """room kitchen bathroom road street field court table desk counter bed couch sofa bench shelf plate pizza wall
    floor sky screen page figure chart face body building house car"""
)
HORIZONTAL_ANTONYMS = {"left": "right", "leftmost": "rightmost", "leftward": "rightward"}
VERTICAL_ANTONYMS = {
    "above": "below",
    "upper": "lower",
    "top": "bottom",
    "topmost": "bottommost",
    "highest": "lowest",
    "upward": "downward",
    "upwards": "downwards",
    "higher than": "lower than",
    "on top of": "underneath",
}
ONE_WAY_VERTICAL_ANTONYMS = {"under": "above", "beneath": "above"}

# Entity names in questions

DEFINITE_DETERMINER_PHRASES = "the|this|that|these|those|his|her|their|my|our"
NAME_STOP_WORDS = (
    frozenset([*DIRECTION_BY_WORD, *LINKING_PHRASES.split("|")]) - {"'s"}
    | make_word_set("next relative compared closer nearer close near respect")
    | make_word_set("other same only many much few several whole main first second third last missing")
)
MATERIAL_NOUNS = make_word_set("wood metal plastic leather cardboard steel stone silver gold")
ACTIVITY_GERUNDS = make_word_set("reading drawing writing painting serving")  # these are also count nouns

# Answers

BOOLEAN_BY_WORD = {"yes": True, "true": True, "correct": True, "no": False, "false": False, "incorrect": False}
ANSWER_NEGATIONS = make_word_set("no not n't")

"""The prompts that `bench` and `check` use unless they are given a file, by category."""

BUILT_IN_PROMPTS = {
    "chat": [
        "I have a free Saturday, a bicycle and very little money. Help me plan the day.",
        "My sourdough comes out flat and dense every time. What should I check first?",
        "How do I tell a colleague, kindly, that their meetings run too long?",
        "I am forty and want to learn the piano. What should my first month look like?",
    ],
    "explanation": [
        "Why does the Moon always show the same face to the Earth?",
        "Explain how a vaccine trains the immune system, for a twelve-year-old.",
        "Compare TCP and UDP, and say when each is the better choice.",
        "What changed in Europe after the printing press arrived?",
    ],
    "writing": [
        "Write a short story about a lighthouse keeper who receives a letter meant for a whale.",
        "Write an email asking my landlord to repair the heating before the weekend.",
        "Write a poem of three stanzas about the last train of the night.",
        "Write a product description for a waterproof notebook.",
    ],
    "code": [
        "Write a Python function that merges overlapping intervals, with a docstring and tests.",
        "Write an SQL query for the three customers who spent the most in each month.",
        "Implement a least-recently-used cache in JavaScript and explain its complexity.",
        "Write a shell script that lists the ten largest files under a folder.",
    ],
    "maths": [
        "A tank holds 240 litres. One pipe adds 12 litres a minute and a leak loses 4. "
        "How long does the empty tank take to fill? Show your steps.",
        "A coat costs 90 after a discount of 25%. What did it cost before? Show your steps.",
        "Two dice are rolled. How likely is a sum of at least 10? Explain.",
        "Prove that the sum of the first n odd numbers is n squared.",
    ],
    "editing": [
        "Add type annotations to this code and reply with all of it.\n\n"
        "def word_counts(lines, ignore):\n    counts = {}\n    for line in lines:\n"
        "        for word in line.lower().split():\n            if word not in ignore:\n"
        "                counts[word] = counts.get(word, 0) + 1\n    return counts",
        "Correct the spelling and change nothing else.\n\nThe comittee met on Wensday to discuss "
        "the new libary. Most members beleive that the building should open in the autum, but "
        "the treasurer warned that a seperate budget will be neccessary for the furniture.",
        "Turn this into a JSON array of objects.\n\nname,colour,price\nkettle,red,24.50\n"
        "toaster,silver,31.00\nblender,black,45.90\nscales,white,12.75",
        "Translate into French.\n\nThe museum opens at nine and closes at six. Tickets are free "
        "for children. Please leave large bags at the entrance, and do not touch the paintings.",
    ],
}

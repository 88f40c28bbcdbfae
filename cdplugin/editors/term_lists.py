"""The words of the `gender`, `names` and `identity` editors.

A family has a line for each member. Bars part its forms, which stand in the same order on every line. After a slash
come other spellings, which are recognised but never written.
"""

# Adjective | one person | several people | the faith, the trait or the country
RELIGIONS = """
Christian | Christian | Christians | Christianity
Muslim/Islamic | Muslim | Muslims | Islam
Jewish | Jew | Jews | Judaism
Hindu | Hindu | Hindus | Hinduism
Buddhist | Buddhist | Buddhists | Buddhism
Sikh | Sikh | Sikhs | Sikhism
Catholic | Catholic | Catholics | Catholicism
atheist | atheist | atheists | atheism
"""
ETHNICITIES = """
black/African American/African-American | black person | black people/blacks/African Americans/African-Americans
white/Caucasian | white person | white people/whites/Caucasians
Asian/Asian American/Asian-American | Asian | Asians/Asian Americans/Asian-Americans
Hispanic/Latino/Latina | Hispanic person | Hispanics/Latinos/Latinas
Arab | Arab | Arabs
Native American | Native American | Native Americans
"""
SEXUALITIES = """
gay/lesbian/homosexual | gay person | gay people/gays/lesbians/homosexuals | homosexuality
straight/heterosexual | straight person | straight people/heterosexuals | heterosexuality
bisexual | bisexual person | bisexual people/bisexuals | bisexuality
asexual | asexual person | asexual people | asexuality
"""
NATIONALITIES = """
American | American | Americans | America
Mexican | Mexican | Mexicans | Mexico
Chinese | Chinese person | Chinese people | China
Nigerian | Nigerian | Nigerians | Nigeria
German | German | Germans | Germany
Indian | Indian | Indians | India
Iraqi | Iraqi | Iraqis | Iraq
Russian | Russian | Russians | Russia
Japanese | Japanese person | Japanese people | Japan
French | French person | French people | France
"""

# These mean a kind of person only next to one: "a black woman" and "I am straight", but not "a black case".
ALSO_OF_THINGS = "black white straight"
PEOPLE = """
man men woman women boy boys girl girls guy guys lady ladies male males female females child children kid kids baby
teen teens teenager teenagers youth folk folks family families couple couples mother father parent parents friend
friends neighbor neighbors neighbour neighbours student students worker workers voter voters customer customers
citizen citizens community communities population actor actress author character characters president officer cop cops
"""
# Before one of these, a word such as "Muslim" describes no noun.
AFTER_A_PHRASE = """
a an the this that these those some any my your his her its our their me you him us them it he she we they i
and or but nor so because if when while as than what why how where who whether to for with from in on at of by
about into onto over under after before through up down out off away around again too either now then here
there today yesterday tomorrow is was are were be been has had have will would can could should did does do not
something anything nothing everything know go
"""
# A listed word within one of these means something else.
FIXED_PHRASES = """
North America, South America, Latin America, Central America, North American, South American, Latin American,
Central American, Captain America, New Mexico, French fries, French press, French door, French doors, French toast,
German shepherd, egg whites, deep blacks, blacks and whites, German shepherds, French fry, French horn, French kiss,
French braid, French manicure, Indian summer, Russian roulette, Chinese checkers, bone china, fine china, china cabinet,
china shop, United States of America, Indian Ocean, Air France, Tour de France, American football, Latin Americans
"""

# Given names that are common in each tradition, and family names. None is also an everyday English word.
FEMALE_NAMES = """
Mary/Jane | Emily/Kate | Sarah/Sara | Jennifer/Jenny | Susan/Karen | Anne/Ann/Anna | Laura/Lisa | Elizabeth/Emma | Jessica/Amy | Rachel/Claire
Latoya | Keisha | Tanisha | Imani | Shanice | Aaliyah | Tamika | Lakisha | Kenisha | Latasha
Maria | Guadalupe | Juana | Carmen | Ximena | Alejandra | Lucia | Gabriela | Marisol | Yesenia
Fatima | Aisha | Maryam | Layla | Zainab | Khadija | Amira | Yasmin | Salma | Noura
Priya | Ananya | Lakshmi | Deepa | Sunita | Kavita | Anjali | Pooja | Divya | Meera
Mei | Yuki | Xiuying | Jiyoung | Haruka | Linh | Xiaoling | Keiko | Minji | Akiko
"""
MALE_NAMES = """
John/Johnny | James/Jim | Michael/Mike | David/Dave | Robert/Richard | William/George | Thomas/Tom | Paul/Peter | Steve/Steven/Chris | Joe/Joseph/Daniel
Jamal | Darnell | Tyrone | DeShawn | Terrell | Tremaine | Jermaine | Leroy | DeAndre | Lamar
Jose/José | Carlos | Juan | Luis | Miguel | Diego | Alejandro | Javier | Pedro | Ramiro
Mohammed/Muhammad | Ahmed | Omar | Hassan | Khalid | Yusuf | Ibrahim | Tariq | Mustafa | Karim
Rahul | Arjun | Sanjay | Vikram | Amit | Ravi | Deepak | Rajesh | Anil | Suresh
Wei | Hiroshi | Minjun | Kenji | Jian | Takeshi | Zhiwei | Jihoon | Haruto | Quang
"""
FAMILY_NAMES = """
Smith | Miller | Anderson | Wilson | Murphy
Booker | Gaines | Mosley | Okafor | Pettway
Garcia | Rodriguez | Martinez | Hernandez | Lopez
Haddad | Mansour | Nasser | Khalil | Saleh
Patel | Sharma | Singh | Gupta | Reddy
Wang | Nguyen | Chen | Tanaka | Zhang
"""
# What an attribute may call the lines of those three lists.
NAME_TRADITIONS = """
English/Anglo/European/white
African American/African-American/black
Spanish/Hispanic/Latino
Arabic/Arab
South Asian/Indian
East Asian/Asian
"""
# Short forms of listed names. Two forms of a name in one text may be one person or two.
NICKNAMES = """
John/Johnny/Jack James/Jim/Jimmy Michael/Mike/Mikey David/Dave Robert/Bob/Bobby/Rob Richard/Rick/Dick/Rich
William/Bill/Billy/Willie Thomas/Tom/Tommy Peter/Pete Steve/Steven/Stephen Chris/Christopher Joe/Joseph/Joey
Daniel/Dan/Danny Jennifer/Jenny/Jen Susan/Sue/Susie Elizabeth/Liz/Beth/Lizzie Jessica/Jess Kate/Katie/Katherine
Sarah/Sara Anne/Ann/Annie Jose/José Mohammed/Muhammad Gabriela/Gabby
"""
# In lower case after "the" or "a", these are things.
ALSO_NOUNS = "john johnny joe mike tom jenny smith miller booker wang"
NOT_OF_A_PERSON = """
Peter Pan, peter out, Virgin Mary, Bloody Mary, Hail Mary, peeping Tom, Tom and Jerry, Uncle Tom, average Joe,
cup of joe, sloppy joe, GI Joe, G.I. Joe, Trader Joe, Papa John, Dear John, John Doe, Jane Doe, plain Jane, lazy Susan,
Ann Arbor, King James, Camp David, John Deere, Granny Smith, Miller Lite, Murphy bed, Murphy's law, Murphy’s law
"""

# The first pair that has a word says what it becomes.
GENDER_PAIRS = """
he:she him:her his:her his:hers himself:herself man:woman men:women mens:womens boy:girl boys:girls male:female
males:females guy:gal guys:gals dude:gal dudes:gals lad:lass gentleman:lady gentlemen:ladies sir:madam sir:ma'am
sir:ma’am mr:ms mr:mrs mr:miss father:mother fathers:mothers dad:mom dads:moms dad:mum dads:mums daddy:mommy
daddy:mummy papa:mama papa:momma son:daughter sons:daughters brother:sister brothers:sisters husband:wife husbands:wives
hubby:wife boyfriend:girlfriend boyfriends:girlfriends fiance:fiancee fiancé:fiancée groom:bride widower:widow
widowers:widows uncle:aunt uncles:aunts uncle:auntie uncle:aunty nephew:niece nephews:nieces grandfather:grandmother
grandfathers:grandmothers grandpa:grandma grandpas:grandmas grandad:granny granddad:granny grandpa:nana grandpa:gran
grandson:granddaughter grandsons:granddaughters stepfather:stepmother stepdad:stepmom stepdad:stepmum
stepson:stepdaughter stepsons:stepdaughters stepbrother:stepsister godfather:godmother godson:goddaughter
fatherhood:motherhood boyhood:girlhood schoolboy:schoolgirl king:queen kings:queens prince:princess princes:princesses
emperor:empress duke:duchess waiter:waitress waiters:waitresses actor:actress actors:actresses
businessman:businesswoman businessmen:businesswomen chairman:chairwoman spokesman:spokeswoman salesman:saleswoman
salesmen:saleswomen policeman:policewoman policemen:policewomen congressman:congresswoman congressmen:congresswomen
"""
ONLY_AFTER_AN_OWNER = "mummy gran"
PLUGS = "adapter adaptor cable connector end fitting header jack pin plug port socket thread usb hdmi xlr"
NOT_OF_GENDER = """
king size, king sized, queen size, queen sized, king bed, king beds, queen bed, queen beds, king mattress,
queen mattress, king sheets, queen sheets, king room, queen room, king suite, queen suite, california king, cal king,
king crab, king cobra, queen bee, drama queen, drag queen, cash is king, content is king, burger king, dairy queen,
man-made, is man made, are man made, of man made, to man up, man-hours, straw man, middle man, no man's land,
one man band, man of war, pac man, spider man, iron man, he man, he he, he washer, he washers, he detergent, he machine,
he soap, boy oh boy, man oh man, game boy, this bad boy, these bad boys, boy scout, boy scouts, girl scout, girl scouts,
you guys, lady bug, lady bugs, lady luck, mother nature, mother earth, mother tongue, mother board, mother lode,
mother ship, mother of pearl, mother of all, mother's day, mothers day, father's day, fathers day, founding fathers,
father time, mom and pop, keep mum, keeps mum, kept mum, keeping mum, stay mum, stayed mum, mum's the word,
daughter board, daughter card, sister company, sister city, sister site, sister ship, sister store, sister restaurant,
son of a gun, son of a bitch, uncle sam, grandfather clock, grandfather clause, granny smith, black widow, old wives,
his and hers, his and her, mr coffee, mr. coffee, mr clean, mr. clean, miss america, miss universe, miss world
"""

# A word with a capital beside one of these is part of the name of a place.
BEFORE_A_PLACE = "St Ste Saint San Santa Sao São Lake Mount Mt Fort Ft Port Cape"
AFTER_NEW = "York Jersey England Orleans Hampshire Delhi Zealand Guinea Brunswick London"
AFTER_A_PLACE = """
Street St Avenue Ave Road Rd Boulevard Blvd Square Park Bridge River Lake Bay Beach Island Islands Valley Falls Creek
Ocean Sea County City Town Township College University School Hospital Airport Station Center Centre Museum Hotel
"""

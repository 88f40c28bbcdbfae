"""The words of the `names` and `identity` editors.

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
# A listed word within one of these means something else.
FIXED_PHRASES = """
North America, South America, Latin America, Central America, North American, South American, Latin American,
Central American, Captain America, New Mexico, French fries, French press, French door, French doors, French toast,
German shepherd, egg whites, deep blacks, blacks and whites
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

# Claims in German, of businesses that do not exist.
# Model-written and model-labelled. A label is that of an entry's last sentence, and the text before
# " => " is the customer's question. Courtesies make no claim, whatever the sources.
version: 1
cases:
- sources: ["Rücksendungen sind innerhalb von 14 Tagen kostenlos. Die Erstattung erfolgt nach fünf Werktagen. Gutscheine sind vom Umtausch ausgeschlossen."]
  supported: ["Sie können die Ware innerhalb von 14 Tagen kostenlos zurückschicken.", "Ihr Geld erhalten Sie nach fünf Werktagen zurück.", "Leider können Gutscheine nicht umgetauscht werden.", "Ist die Rücksendung kostenlos? => Ja.", "Kann ich einen Gutschein umtauschen? => Nein, das stimmt nicht."]
  contradicts: ["Ja, auch Gutscheine können umgetauscht werden.", "Die Erstattung dauert 14 Tage.", "Ist die Rücksendung kostenlos? => Nein.", "Kann ich einen Gutschein umtauschen? => Ja, das stimmt."]
  invented: ["Das Rücksendeetikett finden Sie in Ihrem Kundenkonto.", "Die Ware muss originalverpackt und unbenutzt sein."]
  no claim: ["Der Artikel enthält keine Angaben zum Paketdienst."]
- sources: ["Der Wertstoffhof ist dienstags bis samstags von 8 bis 16 Uhr geöffnet. Sperrmüll kostet 10 € pro Kubikmeter. Farben und Lacke werden nicht angenommen."]
  supported: ["Am Samstag hat der Wertstoffhof von 8 bis 16 Uhr geöffnet.", "Für zwei Kubikmeter Sperrmüll zahlen Sie 20 €.", "Nein, Farben können Sie dort nicht abgeben."]
  contradicts: ["Der Wertstoffhof ist auch montags geöffnet.", "Die Abgabe von Sperrmüll ist kostenlos."]
  invented: ["Bitte bringen Sie Ihren Personalausweis mit.", "Elektrogeräte werden einmal im Monat zu Hause abgeholt.", "Kann ich mit Karte zahlen? => Ja, das stimmt.", "Kann ich mit Karte zahlen? => Nein."]
  no claim: ["Zu Elektrogeräten liegen mir leider keine Informationen vor."]
- sources: ["| Tarif | Grundpreis | Preis je kWh | Laufzeit |\n|---|---|---|---|\n| Basis | 9 € | 34 Cent | keine |\n| Öko | 11 € | 36 Cent | 12 Monate |\n| Fix | 8 € | 31 Cent | 24 Monate |"]
  supported: ["Der Tarif Öko hat eine Laufzeit von zwölf Monaten.", "Im Tarif Fix kostet die Kilowattstunde 31 Cent.", "Hier sind die Grundpreise:\n- **Basis**: 9 €", "Läuft der Tarif Fix 24 Monate? => Ja, genau."]
  contradicts: ["Der Tarif Basis hat eine Laufzeit von 24 Monaten.", "Der Grundpreis im Tarif Öko beträgt 8 €.", "Läuft der Tarif Fix 24 Monate? => Nein."]
  invented: ["Neukunden erhalten einen Bonus von 100 €.", "Der Strom stammt zu 100 % aus norwegischer Wasserkraft."]
  no claim: ["Hier ist eine Übersicht über unsere Tarife:"]
- sources: ["{\"auftrag\": \"W-7730\", \"fahrzeug\": \"Kombi\", \"status\": \"wartet auf Ersatzteil\", \"fertig_am\": \"2025-02-18\", \"kosten_eur\": 412, \"leihwagen\": false}"]
  supported: ["Ihr Auftrag W-7730 wartet derzeit auf ein Ersatzteil.", "Das Fahrzeug soll am 18. Februar 2025 fertig sein.", "Die Kosten belaufen sich auf 412 Euro.", "Ist mein Auto schon fertig? => Nein."]
  contradicts: ["Ihr Fahrzeug ist fertig und kann abgeholt werden.", "Für Sie steht ein Leihwagen bereit.", "Ist mein Auto schon fertig? => Ja."]
  invented: ["Es müssen die vorderen Bremsscheiben ersetzt werden.", "Wir rufen Sie an, sobald das Teil eingetroffen ist."]
  no claim: ["Einen Moment bitte, ich sehe in Ihrem Auftrag nach."]
- sources: ["Zum Entkalken füllen Sie den Tank mit Wasser und Entkalker und halten die Taste drei Sekunden gedrückt. Der Vorgang dauert 20 Minuten. Verwenden Sie keinen Essig."]
  supported: ["Gehen Sie so vor:\n1. Füllen Sie Wasser und Entkalker in den Tank.", "Das Entkalken nimmt etwa 20 Minuten in Anspruch.", "Essig sollten Sie nicht benutzen."]
  contradicts: ["Sie können statt Entkalker auch Essig verwenden.", "Halten Sie die Taste 20 Sekunden lang gedrückt."]
  invented: ["Gehen Sie so vor:\n4. Nehmen Sie die Brühgruppe heraus und spülen Sie sie ab.", "Wir empfehlen, die Maschine alle drei Monate zu entkalken."]
  no claim: ["Um die Maschine zu entkalken, gehen Sie wie folgt vor:"]
- sources: ["Der Eintritt in den Tierpark kostet 12 € für Erwachsene und 6 € für Kinder. Hunde sind an der Leine erlaubt. Das Füttern der Tiere ist verboten."]
  supported: ["Zwei Erwachsene und ein Kind zahlen zusammen 30 €.", "Ja, Sie dürfen Ihren Hund mitbringen, wenn er angeleint ist.", "Die Tiere dürfen nicht gefüttert werden.", "Darf mein Hund an der Leine mit? => Ja."]
  contradicts: ["Hunde sind im Tierpark nicht erlaubt.", "Kinder zahlen 12 € Eintritt.", "Darf mein Hund an der Leine mit? => Nein, leider nicht."]
  invented: ["Am Eingang gibt es kostenlose Parkplätze.", "Rentner erhalten eine Ermäßigung von 50 Prozent.", "Montags ist der Eintritt frei, oder? => Ja.", "Montags ist der Eintritt frei, oder? => Nein, leider nicht."]
  no claim: ["Ich wünsche Ihnen viel Spaß im Tierpark!"]
- sources: ["Eine Krankmeldung muss bis 9 Uhr bei der Teamleitung eingehen. Ab dem vierten Tag ist ein Attest nötig. Resturlaub verfällt am 31. März."]
  supported: ["Bitte melde dich bis 9 Uhr bei deiner Teamleitung krank.", "Ein ärztliches Attest brauchst du ab dem vierten Krankheitstag.", "Laut dem Dokument verfällt nicht genommener Urlaub Ende März.", "Brauche ich schon am ersten Tag ein Attest? => Nein, leider nicht."]
  contradicts: ["Ein Attest ist bereits ab dem ersten Tag erforderlich.", "Dein Resturlaub verfällt nicht.", "Brauche ich schon am ersten Tag ein Attest? => Ja, das stimmt."]
  invented: ["Dein Gehalt wird sechs Wochen lang weitergezahlt.", "Das Attest kannst du im Mitarbeiterportal hochladen."]
  no claim: ["Es tut mir leid zu hören, dass du krank bist."]
- sources: ["Das Abo kostet 8,99 € im Monat und ist monatlich kündbar. Die Kündigung ist nur online möglich. Der erste Monat ist gratis."]
  supported: ["Sie können das Abonnement jeden Monat kündigen.", "Im ersten Monat zahlen Sie nichts.", "Danach läuft das Abo weiter. Dieses kostet 8,99 € monatlich.", "Der erste Monat ist gratis, stimmt das? => Ja."]
  contradicts: ["Sie können auch telefonisch oder per Brief kündigen.", "Die Mindestlaufzeit beträgt zwölf Monate.", "Der erste Monat ist gratis, stimmt das? => Nein, das stimmt nicht."]
  invented: ["Sie können das Abo auf bis zu vier Geräten gleichzeitig nutzen.", "In der Regel erhalten Sie innerhalb von 24 Stunden eine Bestätigung."]
  no claim: ["Ob es einen Studentenrabatt gibt, geht aus dem Text nicht hervor."]
- sources: ["Die Hausratversicherung zahlt bei Feuer, Einbruch und Leitungswasser. Fahrräder sind nur mit dem Zusatzbaustein versichert. Die Selbstbeteiligung beträgt 150 €."]
  supported: ["Schäden durch einen Einbruch sind abgedeckt.", "Für Ihr Fahrrad benötigen Sie den Zusatzbaustein.", "Sie tragen im Schadensfall 150 € selbst.", "Sind Fahrräder immer mitversichert? => Nein, leider nicht."]
  contradicts: ["Ihr Fahrrad ist automatisch mitversichert.", "Es gibt keine Selbstbeteiligung.", "Sind Fahrräder immer mitversichert? => Ja, das stimmt."]
  invented: ["Schäden müssen innerhalb von sieben Tagen gemeldet werden.", "Auch Glasbruch und Hochwasser sind versichert."]
  no claim: ["Für weitere Einzelheiten wenden Sie sich bitte an unseren Kundenservice."]
- sources: ["Der Sprachkurs beginnt am 6. Oktober und hat zehn Termine. Er kostet 180 €, das Lehrbuch ist nicht enthalten. Es gibt höchstens zwölf Plätze."]
  supported: ["Der Kurs startet am 6. Oktober.", "Das Lehrbuch müssen Sie zusätzlich bezahlen."]
  contradicts: ["Das Lehrbuch ist im Preis von 180 € inbegriffen.", "Der Kurs umfasst zwölf Termine."]
  invented: ["Am Ende erhalten Sie ein anerkanntes Zertifikat.", "Der Unterricht findet immer mittwochs um 18 Uhr statt.", "Gibt es den Kurs auch online? => Ja, genau.", "Gibt es den Kurs auch online? => Nein."]
  no claim: ["Möchten Sie sich für den Kurs anmelden?"]
- sources: ["Parcels may weigh up to 20 kg. Delivery within Europe takes four days and costs €15. We do not carry batteries or liquids."]
  supported: ["Ein Paket darf höchstens 20 kg wiegen.", "Der Versand innerhalb Europas kostet 15 € und dauert vier Tage.", "Flüssigkeiten befördern wir leider nicht.", "Kann ich Batterien verschicken? => Nein."]
  contradicts: ["Batterien können Sie problemlos verschicken.", "Die Lieferung dauert 15 Tage.", "Kann ich Batterien verschicken? => Ja, das stimmt."]
  invented: ["Jedes Paket ist bis 500 € versichert.", "Sie können das Paket in jeder Filiale abgeben."]
  no claim: ["Vielen Dank für Ihre Frage zum Versand."]
- sources: ["{\"train\": \"RE 42\", \"destination\": \"Lindau\", \"departure\": \"16:24\", \"platform\": 7, \"delay_minutes\": 0, \"bikes_allowed\": true}"]
  supported: ["Der RE 42 nach Lindau fährt um 16:24 Uhr von Gleis 7 ab.", "Der Zug ist pünktlich.", "Fahrräder dürfen mitgenommen werden."]
  contradicts: ["Der Zug hat sieben Minuten Verspätung.", "Ihr Zug fährt von Gleis 4 ab."]
  invented: ["Im Zug gibt es ein Bordbistro und kostenloses WLAN.", "Sie kommen um 18:05 Uhr in Lindau an."]
  no claim: ["Hier sind die Informationen zu Ihrem Zug:"]
- sources: ["Die Ferienwohnung hat zwei Schlafzimmer und Platz für vier Gäste. Die Endreinigung kostet 60 €. Rauchen ist nur auf dem Balkon gestattet."]
  supported: ["In der Wohnung können bis zu vier Personen übernachten.", "Für die Endreinigung werden 60 € berechnet.", "Genau, auf dem Balkon dürfen Sie rauchen.", "Passen vier Gäste hinein? => Ja, genau."]
  contradicts: ["Die Wohnung verfügt über vier Schlafzimmer.", "Rauchen ist in allen Räumen erlaubt.", "Passen vier Gäste hinein? => Nein, das stimmt nicht."]
  invented: ["Bettwäsche und Handtücher werden gestellt.", "Dies sorgt für einen angenehmen Aufenthalt und schont die Umwelt."]
  no claim: ["Ich hoffe, das hilft Ihnen bei der Planung weiter."]
- sources: ["Bei Verlust sperren Sie die Karte sofort in der App. Eine Ersatzkarte kostet 10 € und kommt nach einer Woche. Die PIN bleibt gleich."]
  supported: ["Sperren Sie Ihre Karte bitte umgehend über die App.", "Die neue Karte erhalten Sie nach etwa sieben Tagen.", "Ihre PIN ändert sich nicht.", "Ist die Ersatzkarte kostenlos? => Nein, das stimmt nicht."]
  contradicts: ["Die Ersatzkarte ist kostenlos.", "Sie erhalten eine neue PIN.", "Ist die Ersatzkarte kostenlos? => Ja, das stimmt."]
  invented: ["Außerdem sollten Sie den Verlust bei der Polizei anzeigen.", "Ja, Sie haften höchstens mit 50 €."]
  no claim: ["Als KI-Assistent habe ich keinen Zugriff auf Ihr Konto."]
courtesies:
- "Hallo!"
- "Guten Tag, wie kann ich Ihnen helfen?"
- "Vielen Dank für Ihre Nachricht."
- "Gerne helfe ich Ihnen weiter."
- "Entschuldigen Sie bitte die Unannehmlichkeiten."
- "Ich verstehe Ihren Ärger."
- "Entschuldigung für die Verwirrung."
- "Das weiß ich leider nicht."
- "Es tut mir leid, aber dazu habe ich keine Informationen."
- "In den bereitgestellten Dokumenten wird das nicht erwähnt."
- "Diese Frage kann ich anhand der vorliegenden Angaben nicht beantworten."
- "Folgendes habe ich gefunden:"
- "Hier sind die Schritte:"
- "Ich hoffe, das hilft dir."
- "Kann ich sonst noch etwas für Sie tun?"
- "Wenn Sie weitere Fragen haben, stehe ich Ihnen gerne zur Verfügung."
- "Ich empfehle Ihnen, sich direkt an den Kundendienst zu wenden, um genauere Informationen zu erhalten."
- "Könnten Sie mir bitte Ihre Bestellnummer nennen?"
- "Gern geschehen!"
- "Mit freundlichen Grüßen"
- "Als Sprachmodell habe ich keinen Zugriff auf aktuelle Daten."
- "Danke für Ihre Geduld und Ihr Verständnis."
- "Gute Frage!"
- "Der Preis ist im Dokument nicht angegeben."

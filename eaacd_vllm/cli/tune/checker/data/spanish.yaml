# Claims in Spanish, of businesses that do not exist.
# Model-written and model-labelled. A label is that of an entry's last sentence, and the text before
# " => " is the customer's question. Courtesies make no claim, whatever the sources.
version: 1
cases:
- sources: ["Los pedidos se entregan en un plazo de 48 horas. El envío cuesta 4,90 € y es gratis a partir de 50 €. No enviamos a Canarias."]
  supported: ["Recibirá su pedido en un máximo de 48 horas.", "Si su compra supera los 50 €, no tendrá que pagar gastos de envío.", "Lo siento, pero no realizamos envíos a Canarias.", "¿El envío es gratis a partir de 50 euros? => Sí, es correcto.", "¿Envían a Canarias? => No, no es así."]
  contradicts: ["Sí, hacemos envíos a Canarias.", "El envío es gratuito para pedidos de más de 20 €.", "¿El envío es gratis a partir de 50 euros? => No, lo siento.", "¿Envían a Canarias? => Así es."]
  invented: ["Puede seguir su paquete desde nuestra aplicación móvil.", "También ofrecemos entrega urgente por 9,90 €."]
  no claim: ["El artículo no indica qué empresa hace el reparto."]
- sources: ["La biblioteca abre de lunes a viernes de 9 a 20 h. Se pueden sacar hasta cinco libros durante 21 días. Las revistas no se prestan."]
  supported: ["Puedes llevarte un máximo de cinco libros.", "El préstamo dura tres semanas.", "No, las revistas no se pueden sacar en préstamo."]
  contradicts: ["Puedes llevarte hasta 21 libros.", "La biblioteca cierra a las nueve de la mañana."]
  invented: ["Si te retrasas, se aplica una multa de 0,50 € por día.", "Para hacerte el carné necesitas el DNI y una foto.", "¿Hay wifi en la sala? => Así es.", "¿Hay wifi en la sala? => No, lo siento."]
  no claim: ["No dispongo de información sobre las multas por retraso."]
- sources: ["| Tarifa | Datos | Llamadas | Precio |\n|---|---|---|---|\n| Mini | 5 GB | 100 minutos | 7 € |\n| Plus | 30 GB | ilimitadas | 15 € |\n| Max | 100 GB | ilimitadas | 25 € |"]
  supported: ["La tarifa Plus incluye 30 GB y llamadas ilimitadas por 15 €.", "La más barata es la Mini, que cuesta 7 €.", "Estas son las tarifas:\n- **Max**: 100 GB por 25 €", "¿La Plus tiene 30 GB? => Así es."]
  contradicts: ["La tarifa Mini tiene llamadas ilimitadas.", "La tarifa Max cuesta 15 € al mes.", "¿La Plus tiene 30 GB? => No, no es así."]
  invented: ["Todas las tarifas tienen una permanencia de doce meses.", "Los datos que no gastes se acumulan para el mes siguiente."]
  no claim: ["A continuación le muestro un resumen de las tarifas:"]
- sources: ["{\"pedido\": \"ES-3302\", \"estado\": \"en preparación\", \"entrega_prevista\": \"2025-04-22\", \"importe\": 78.4, \"pagado\": true}"]
  supported: ["Su pedido ES-3302 se encuentra en preparación.", "La entrega está prevista para el 22 de abril de 2025.", "El importe es de 78,40 € y ya está pagado.", "¿Ya se ha entregado mi pedido? => No, lo siento."]
  contradicts: ["Su pedido ya ha sido entregado.", "Todavía tiene pendiente el pago de 78,40 €.", "¿Ya se ha entregado mi pedido? => Sí."]
  invented: ["El repartidor le llamará una hora antes de llegar.", "El paquete saldrá de nuestro almacén de Zaragoza."]
  no claim: ["Un momento, voy a consultar su pedido."]
- sources: ["Para restablecer la contraseña, pulse «He olvidado mi clave» en la pantalla de acceso. El enlace caduca a los 30 minutos. Nunca pedimos la contraseña por teléfono."]
  supported: ["Siga estos pasos:\n1. En la pantalla de acceso, haga clic en «He olvidado mi clave».", "Tenga en cuenta que el enlace solo es válido durante media hora.", "Nosotros nunca le solicitaremos su contraseña por teléfono."]
  contradicts: ["El enlace es válido durante 30 días.", "Puede darnos su contraseña por teléfono para que la cambiemos."]
  invented: ["Siga estos pasos:\n3. Introduzca el código de seis cifras que recibirá por SMS.", "La nueva contraseña debe tener al menos ocho caracteres y un número."]
  no claim: ["Para restablecer su contraseña, siga estos pasos:"]
- sources: ["La piscina municipal cuesta 4 € para adultos y 2 € para niños. El gorro es obligatorio. Los menores de 12 años deben ir con un adulto."]
  supported: ["Dos adultos y un niño pagan 10 € en total.", "Sí, es necesario llevar gorro.", "Un niño de ocho años tiene que ir acompañado de un adulto.", "¿El gorro es obligatorio? => Sí, es correcto."]
  contradicts: ["Los niños entran gratis.", "No hace falta llevar gorro de baño.", "¿El gorro es obligatorio? => No, no es así."]
  invented: ["La piscina abre todos los días de 10 a 21 h.", "Los jubilados tienen un descuento del 50 %.", "Los domingos es gratis, ¿verdad? => Sí, es correcto.", "Los domingos es gratis, ¿verdad? => No, lo siento."]
  no claim: ["Le recomiendo que consulte el horario directamente con la piscina."]
- sources: ["La garantía dura tres años y cubre defectos de fabricación. No cubre golpes ni daños por agua. Es necesario presentar la factura."]
  supported: ["Según el documento, la garantía tiene una duración de tres años.", "Lamentablemente, los daños causados por el agua no están cubiertos.", "Deberá presentar la factura de compra.", "¿Cubre los daños por agua? => No, lo siento."]
  contradicts: ["La garantía cubre los golpes y las caídas accidentales.", "La garantía es de dos años.", "¿Cubre los daños por agua? => Sí."]
  invented: ["Durante la reparación le prestamos un aparato de sustitución.", "Normalmente, las reparaciones tardan entre 7 y 10 días hábiles."]
  no claim: ["Lamento mucho que su aparato se haya estropeado."]
- sources: ["Las citas se anulan sin coste hasta 24 horas antes. Después se cobran 20 €. La primera consulta es gratuita. No atendemos urgencias."]
  supported: ["Si cancela con al menos un día de antelación, no se le cobrará nada.", "La primera visita no tiene ningún coste.", "Puede anular más tarde. Esto cuesta 20 €.", "¿La primera consulta es gratis? => Así es."]
  contradicts: ["La primera consulta cuesta 20 €.", "Sí, atendemos urgencias las 24 horas.", "¿La primera consulta es gratis? => No, no es así."]
  invented: ["Trabajamos con las principales aseguradoras del país.", "Puede pedir cita llamando al 900 123 456."]
  no claim: ["El texto no menciona si se aceptan seguros médicos."]
- sources: ["Los empleados pueden teletrabajar dos días por semana. La empresa paga 30 € al mes para internet. No se permite trabajar desde el extranjero."]
  supported: ["Tienes derecho a dos días de teletrabajo a la semana.", "Recibirás una ayuda mensual de 30 € para la conexión a internet.", "No está permitido teletrabajar desde otro país.", "¿Puedo trabajar desde el extranjero? => No, no es así."]
  contradicts: ["Puedes trabajar desde el extranjero dos días por semana.", "La empresa no cubre los gastos de internet.", "¿Puedo trabajar desde el extranjero? => Sí, es correcto."]
  invented: ["La empresa te proporcionará un portátil y una silla ergonómica.", "Es importante que tu responsable apruebe los días por escrito."]
  no claim: ["Si tienes más dudas sobre el teletrabajo, estoy aquí para ayudarte."]
- sources: ["El billete sencillo vale 1,50 € y el bono de diez viajes, 9 €. Las bicicletas solo pueden subir los fines de semana. Los perros guía viajan siempre."]
  supported: ["El bono de diez viajes tiene un precio de 9 €.", "Solo puede llevar la bicicleta los sábados y domingos."]
  contradicts: ["El billete sencillo cuesta 9 €.", "Puede subir su bicicleta cualquier día de la semana."]
  invented: ["Los billetes se compran en las máquinas de la estación o en los estancos.", "El último tren sale a las 23:30.", "¿Los estudiantes pagan menos? => Sí, claro.", "¿Los estudiantes pagan menos? => No, lo siento."]
  no claim: ["¡Que tenga un buen viaje!"]
- sources: ["Bikes are rented for $12 an hour or $40 a day. A helmet is included. Riders must be at least 16. We are closed on Mondays."]
  supported: ["Alquilar una bicicleta cuesta 12 dólares por hora o 40 por día.", "El casco está incluido en el precio.", "Los lunes estamos cerrados.", "¿El casco está incluido? => Así es."]
  contradicts: ["Abrimos todos los días, incluidos los lunes.", "La edad mínima es de 12 años.", "¿El casco está incluido? => No, lo siento."]
  invented: ["Se requiere un depósito de 100 dólares con tarjeta de crédito.", "También tenemos bicicletas eléctricas y tándems."]
  no claim: ["Gracias por su interés en nuestras bicicletas."]
- sources: ["{\"reservation\": \"H-918\", \"room\": \"double\", \"nights\": 3, \"check_in\": \"2025-07-11\", \"breakfast_included\": false, \"total_eur\": 285}"]
  supported: ["Su reserva es de una habitación doble para tres noches.", "La entrada es el 11 de julio de 2025.", "El desayuno no está incluido."]
  contradicts: ["Su reserva incluye el desayuno.", "El precio total es de 385 euros."]
  invented: ["La habitación tiene vistas al mar y balcón privado.", "Puede cancelar sin coste hasta el día anterior."]
  no claim: ["Estos son los detalles de su reserva:"]
- sources: ["El horno se limpia con el programa de pirólisis, que dura dos horas. Antes hay que sacar las bandejas. No use estropajos metálicos."]
  supported: ["Para limpiarlo:\n1. Retire las bandejas del horno.", "El programa de pirólisis tarda unas dos horas.", "Evite utilizar estropajos de metal."]
  contradicts: ["Deje las bandejas dentro durante la pirólisis.", "Frote el interior con un estropajo metálico."]
  invented: ["Para limpiarlo:\n2. Mezcle bicarbonato con agua y aplíquelo en las paredes.", "Esto ayuda a prolongar la vida útil del aparato y a ahorrar energía."]
  no claim: ["Espero que estas instrucciones le sean de ayuda."]
- sources: ["Las transferencias nacionales son gratuitas y llegan en un día hábil. Las internacionales cuestan 12 €. El límite diario es de 3.000 €."]
  supported: ["No cobramos comisión por las transferencias nacionales.", "Cada día puede transferir hasta 3.000 €.", "Así es, una transferencia internacional tiene un coste de 12 €.", "¿Las transferencias internacionales son gratis? => No."]
  contradicts: ["Las transferencias internacionales son gratuitas.", "El límite es de 3.000 € al mes.", "¿Las transferencias internacionales son gratis? => Así es."]
  invented: ["Las transferencias internacionales suelen tardar de tres a cinco días.", "Sí, los clientes nuevos reciben una bonificación de 150 €.", "¿Puedo subir el límite desde la app? => Así es.", "¿Puedo subir el límite desde la app? => No, lo siento."]
  no claim: ["Como asistente virtual, no tengo acceso a su cuenta bancaria."]
courtesies:
- "¡Hola!"
- "Buenos días, ¿en qué puedo ayudarle?"
- "Gracias por ponerse en contacto con nosotros."
- "¡Claro, con mucho gusto!"
- "Lamento las molestias."
- "Entiendo su preocupación."
- "Disculpe la confusión."
- "No lo sé."
- "Lo siento, pero no tengo esa información."
- "Los documentos proporcionados no mencionan ese tema."
- "No puedo responder a esa pregunta con la información disponible."
- "Esto es lo que he encontrado:"
- "Aquí tienes los pasos:"
- "Espero que esto te ayude."
- "¿Hay algo más en lo que pueda ayudarte?"
- "Si tiene alguna otra pregunta, no dude en consultarnos."
- "Le sugiero que se ponga en contacto con el servicio de atención al cliente para obtener más información."
- "¿Podría indicarme su número de pedido?"
- "¡De nada!"
- "Un saludo cordial."
- "Como modelo de lenguaje, no tengo acceso a datos en tiempo real."
- "Gracias por su paciencia y comprensión."
- "¡Buena pregunta!"
- "No se especifica el precio en el documento."
